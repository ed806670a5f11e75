"""The commands that set a deployment up. The manual repeats them, and the tests run them."""

import shlex
from collections.abc import Sequence

from flwr_vfl.clients.app import NODE_CONFIG_KEY
from flwr_vfl.deployment.gateway import CONFIG_FILE, LOOPBACK, Gateway

NODE_SECRET_FILE = "node-secret"

_TEXT = """\
Every side keeps its own folder and data to itself. The label holder installs all of flwr_vfl, and
nginx.

1. The label holder, in label-holder/, makes a certificate and names the connection:

```sh
openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=superlink \\
    -addext subjectAltName={names} -keyout server.key -out server.pem
cp server.pem ca.crt
mkdir -p ~/.flwr && cat >> ~/.flwr/config.toml <<EOF

[superlink.vfl]
address = "{loopback}:{link_port}"
root-certificates = "$PWD/ca.crt"
EOF
```

2. There it starts two processes. The SuperLink runs the code of whoever reaches it, so it listens
   on loopback only. The parties reach nginx at {address}, which passes only the nodes' API.

```sh
flower-superlink --host {loopback} --port {link_port} --enable-supernode-auth \\
    --ssl-ca-certfile ca.crt --ssl-certfile server.pem --ssl-keyfile server.key \\
    --database superlink.db --disable-runtime-dependency-installation
```

```sh
nginx -p "$PWD" -c {gateway_file} -e stderr
```

3. Each party, in parties/NAME/, installs only what a party needs, from a copy of flwr_vfl's source:

```sh
python3 -m venv venv && . venv/bin/activate && pip install uv
uv pip install --torch-backend cpu -r requirements.txt
uv pip install --no-deps /path/to/flwr_vfl
```

   It makes a key, and a secret for its own two processes. It sends node-key.pub and gets ca.crt:

```sh
ssh-keygen -t ecdsa -b 384 -N "" -f node-key
(umask 077 && openssl rand -hex 32 > {secret})
```

4. The label holder, here, registers each key. Only that node can then answer under that name.

```sh
{registrations}
```

5. Each party, in its folder, checks the paths in party.toml and starts two processes. Only the
   flwr_vfl that it installed then runs. Nodes that share a machine need a --port each, in both.

```sh
flower-supernode --superlink {address} --root-certificates ca.crt \\
    --auth-supernode-private-key node-key --isolation process \\
    --superexec-auth-secret-file {secret}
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


def instructions(parties: Sequence[str], gateway: Gateway) -> str:
    """Return each side's steps as Markdown."""
    registrations = (
        shlex.join(["flwr-vfl", "register", party, f"parties/{party}/node-key.pub", "vfl"])
        for party in parties
    )
    return _TEXT.format(
        address=gateway.address,
        loopback=LOOPBACK,
        link_port=gateway.link_port,
        gateway_file=CONFIG_FILE,
        names=gateway.certificate_names,
        registrations="\n".join(registrations),
        secret=NODE_SECRET_FILE,
        key=NODE_CONFIG_KEY,
    )
