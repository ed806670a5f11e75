"""The commands that set a deployment up. The manual repeats them, and the tests run them."""

import ipaddress
import re
import shlex
from collections.abc import Sequence

from flwr_vfl.clients.app import NODE_CONFIG_KEY
from flwr_vfl.errors import InputError

_LOOPBACK = "127.0.0.1"
_TEXT = """\
Every side keeps its own folder and data to itself. The label holder installs all of flwr_vfl.

1. The label holder, in label-holder/, makes a certificate and names the connection:

```sh
openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=superlink \\
    -addext subjectAltName={names} -keyout server.key -out server.pem
cp server.pem ca.crt
mkdir -p ~/.flwr && cat >> ~/.flwr/config.toml <<EOF

[superlink.vfl]
address = "127.0.0.1:{port}"
root-certificates = "$PWD/ca.crt"
EOF
```

2. There it starts the SuperLink. Whoever can reach that port can also register keys and run code
   on this machine, unless a proxy passes them only /v1/fleet/.

```sh
flower-superlink --host {bind} --port {port} --enable-supernode-auth \\
    --ssl-ca-certfile ca.crt --ssl-certfile server.pem --ssl-keyfile server.key \\
    --database superlink.db --disable-runtime-dependency-installation
```

3. Each party, in parties/NAME/, installs only what a party needs, from a copy of flwr_vfl's source:

```sh
python3 -m venv venv && . venv/bin/activate && pip install uv
uv pip install --torch-backend cpu -r requirements.txt
uv pip install --no-deps /path/to/flwr_vfl
```

   It makes a key, sends node-key.pub and gets ca.crt:

```sh
ssh-keygen -t ecdsa -b 384 -N "" -f node-key
```

4. The label holder, here, registers each key:

```sh
{registrations}
```

5. Each party, in its folder, checks the paths in party.toml and starts two processes. Only the
   flwr_vfl that it installed then runs. Nodes that share a machine need a --port each, in both.

```sh
flower-supernode --superlink {address} --root-certificates ca.crt \\
    --auth-supernode-private-key node-key --isolation process
```

```sh
flwr-vfl serve party.toml
```

   A party that trusts the label holder with its files may start this one instead. It runs
   whatever code is submitted.

```sh
flower-supernode --superlink {address} --root-certificates ca.crt \\
    --auth-supernode-private-key node-key --node-config '{key}="party.toml"'
```

6. The label holder, here, trains, and later scores a data set that each side has listed:

```sh
flwr-vfl run app vfl
```

```sh
flwr-vfl run app vfl --run-config 'action="predict" dataset="week-12"'
```

7. To score live, it starts the endpoint, which runs until `flwr stop`, and asks from another shell:

```sh
flwr-vfl run app vfl --run-config 'action="endpoint"'
```

```sh
curl http://127.0.0.1:8080/v1/predict -d '{{"rows": [{{"id": "7"}}]}}' \\
    -H "Authorization: Bearer $(cat label-holder/endpoint-token)"
```
"""


def instructions(parties: Sequence[str], address: str) -> str:
    """Return each side's steps as Markdown, for a SuperLink that parties reach at `address`."""
    if (parts := re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", address)) is None:
        raise InputError(f"{address!r:.80} is no address of a SuperLink. Write it as HOST:PORT.")
    host, port = parts[1].strip("[]"), parts[2]
    try:
        name = f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        name = f"DNS:{host}"
    keys = (shlex.quote(f"parties/{party}/node-key.pub") for party in parties)
    return _TEXT.format(
        address=address,
        port=port,
        bind=_LOOPBACK if host in (_LOOPBACK, "localhost") else "0.0.0.0",
        # The SuperLink's own SuperExec connects over loopback, and checks the certificate too.
        names=",".join(dict.fromkeys([name, f"IP:{_LOOPBACK}"])),
        registrations="\n".join(f"flwr supernode register {key} vfl" for key in keys),
        key=NODE_CONFIG_KEY,
    )
