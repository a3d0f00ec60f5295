"""A pytest plugin: a skip is a failure, and a failure is printed at once, before any timeout."""

import pytest

# What a test may be skipped for on a machine that has all that it needs.
EXCUSES = ("promised on the CPU only",)


def _refuse_skip(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(excuse in reason for excuse in EXCUSES):
            report.outcome, report.longrepr = "failed", f"This has to run here. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


class _Printer:
    def __init__(self, terminal):
        self.terminal = terminal

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.terminal.write_line(f"\nFAILED {report.nodeid}\n{report.longreprtext}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self):
        self.terminal.config.option.tbstyle = "no"  # they have been printed


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if not hasattr(session.config, "workerinput"):
        plugins.register(_Printer(plugins.get_plugin("terminalreporter")))
