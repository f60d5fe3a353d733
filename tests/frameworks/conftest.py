import os

import pytest

from safeloader import uninstall

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")  # these tests need no network


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    uninstall()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning"))
