"""Settings, and the pool of threads."""

import threading
from multiprocessing.pool import ThreadPool

import pytest

from gingham.base import threads
from gingham.base.errors import SettingError
from gingham.base.settings import read_settings


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("GINGHAM_CHECK", "sometimes", "on, twice, strict, off"),
        ("GINGHAM_CHEK", "on", "Did you mean GINGHAM_CHECK"),
        ("GINGHAM_SERIALIZE", "2", "Use one of"),
        ("GINGHAM_TUNE", "-1", "seconds"),
        ("GINGHAM_LOAD", "/no/such/folder", "GINGHAM_DUMP"),
    ],
)
def test_a_bad_setting_is_named(name, value, remedy):
    with pytest.raises(SettingError, match=f"{name}.*{remedy}"):
        read_settings({name: value})


def test_settings_forgive_case_and_spaces():
    assert read_settings({"GINGHAM_CHECK": " Strict ", "GINGHAM_HOST": ""}).check == "strict"


def test_a_thread_in_the_background_leaves_the_pool_to_others(monkeypatch):
    def workers():
        return set(threads.in_shares(lambda _: threading.current_thread(), 1 << 24))

    monkeypatch.setattr(threads, "THREADS", 2)
    with ThreadPool(1, threads.work_alone) as background:
        assert background.apply(workers) == {background.apply(threading.current_thread)}
    assert threading.current_thread() not in workers()
