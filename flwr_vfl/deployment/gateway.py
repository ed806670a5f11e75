"""The one port that parties can reach: nginx, which passes the SuperLink only the nodes' API."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self

from flwr_vfl.errors import InputError

LOOPBACK = "127.0.0.1"
CONFIG_FILE = "nginx.conf"

_FIRST_UNPRIVILEGED_PORT, _LAST_PORT, _SPARE_PORT = 1024, 65535, 8001
_CONFIG = """\
# The parties' only way in. The SuperLink takes runs and keys from whoever reaches it, so it stays
# on loopback, and nothing but the nodes' API is passed to it.
daemon off;
pid nginx.pid;
error_log stderr;
events {{}}

http {{
    access_log off;
    server_tokens off;
    # nginx makes these folders at its start. Nothing is buffered, so they stay empty.
    client_body_temp_path .nginx;
    proxy_temp_path .nginx;
    fastcgi_temp_path .nginx;
    scgi_temp_path .nginx;
    uwsgi_temp_path .nginx;

    upstream superlink {{
        server {loopback}:{link_port};
        # The SuperLink closes a connection that has been idle for 5 s.
        keepalive 32;
        keepalive_timeout 3s;
    }}

    server {{
        listen {listen} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;

        location /v1/fleet/ {{
            # With a path here, the SuperLink gets the path that was matched, and not the raw one.
            proxy_pass https://superlink/v1/fleet/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
            client_max_body_size 0;
        }}
        location = /v1/fleet/register-node {{ return 403; }}
        location / {{ return 403; }}
    }}
}}
"""


@dataclass(frozen=True)
class Gateway:
    """Where the parties reach the label holder."""

    host: str
    port: int

    @classmethod
    def at(cls, address: str) -> Self:
        """Return the gateway at ``HOST:PORT``."""
        parts = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", address)
        if parts is None or not 0 < int(parts[2]) <= _LAST_PORT:
            raise InputError(
                f"{address!r:.80} is no address of a SuperLink. Write it as HOST:PORT."
            )
        return cls(parts[1], int(parts[2]))

    @property
    def address(self) -> str:
        """``HOST:PORT``."""
        return f"{self.host}:{self.port}"

    @property
    def link_port(self) -> int:
        """The SuperLink's port on loopback: the next one, unless that would need privileges."""
        return self.port + 1 if _FIRST_UNPRIVILEGED_PORT <= self.port < _LAST_PORT else _SPARE_PORT

    @property
    def certificate_names(self) -> str:
        """The certificate's alternative names, as openssl takes them."""
        try:
            name = f"IP:{ipaddress.ip_address(self.host.strip('[]'))}"
        except ValueError:
            name = f"DNS:{self.host}"
        # The SuperLink's own SuperExec connects over loopback, and checks the certificate too.
        return ",".join(dict.fromkeys([name, f"IP:{LOOPBACK}"]))

    def config(self) -> str:
        """Return a whole nginx config, whose paths are relative to the label holder's folder."""
        listen = f"[::]:{self.port}" if self.host.startswith("[") else str(self.port)
        if self.host in (LOOPBACK, "localhost", "[::1]"):
            listen = self.address.replace("localhost", LOOPBACK)
        return _CONFIG.format(loopback=LOOPBACK, link_port=self.link_port, listen=listen)
