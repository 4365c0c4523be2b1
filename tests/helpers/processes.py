"""The environment for tests that start distributed processes."""

import os
import sys


def get_loopback_environment():
    """Return the environment variables, with Gloo restricted to the loopback interface."""
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
