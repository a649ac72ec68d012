"""For tests that interrupt a command."""

import signal


def hear_ctrl_c():
    """A `preexec_fn`. Tests that run as a shell's background job pass on an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
