import asyncio
import inspect

import pytest

from rorqual.engine.connector import loader


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test that is a coroutine runs on a loop of its own."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    names = inspect.signature(test).parameters
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture
def patient(monkeypatch):
    """For tests that count computed tokens, since KV that is late is computed instead."""
    monkeypatch.setattr(loader, "LEAST_PATIENCE", 60)
