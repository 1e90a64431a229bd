"""What the tests of the loggers share."""

import urllib.parse
import urllib.request

NAMES = ["a,b", 'say "x"', "x/y", "<b>&", "=SUM(1)", "損失"]
LOGGED = {"model__names": "[" + ", ".join(f"'{name}'" for name in NAMES) + "]", "ckpt_path": "last"}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(port, path, **query):
    try:
        with DIRECT.open(
            f"http://127.0.0.1:{port}/{path}?{urllib.parse.urlencode(query)}", timeout=20
        ) as reply:
            return reply.read()
    except OSError:
        return b""
