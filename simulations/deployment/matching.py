"""Time private id matching between the label holder and one party that share half of their ids."""

import argparse
import secrets
import time

from flwr_vfl.protocol.matching import answer_query, query_fields, read_handles
from flwr_vfl.protocol.messages import Match, Matches
from flwr_vfl.protocol.wire import pack, size_of, unpack
from simulations.federations import print_row


def _match(count: int) -> int:
    """Match `count` ids on each side, check the result, and return the bytes that crossed."""
    asked, held = ([f"customer-{n + shift}" for n in range(count)] for shift in (0, count // 2))
    key, party_key = secrets.token_bytes(32), secrets.token_bytes(32)
    fields = query_fields(asked, "private", key)
    request = pack(Match(token=secrets.token_hex(16), dataset="train", **fields))
    answer, rows = answer_query(unpack(Match, request), held, party_key)
    reply = pack(answer)
    handles = read_handles(unpack(Matches, reply), count, "private", key).tolist()
    if [held[rows[handle]] for handle in handles if handle >= 0] != asked[count // 2 :]:
        raise SystemExit("The matching is wrong.")
    return size_of(request) + size_of(reply)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", nargs="+", type=int, default=[25_000, 50_000, 100_000])
    options = parser.parse_args()
    print_row(["ids on each side", "seconds", "CPU seconds", "CPU ms per id", "MB"])
    for count in options.ids:
        began, used = time.monotonic(), time.process_time()
        megabytes = _match(count) / 1e6
        wall, cpu = time.monotonic() - began, time.process_time() - used
        cells = f"{wall:.1f}", f"{cpu:.1f}", f"{1000 * cpu / count:.2f}", f"{megabytes:.1f}"
        print_row([f"{count:,}", *cells])


if __name__ == "__main__":
    main()
