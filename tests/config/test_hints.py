"""A command that dlexp prints as advice finds the same data and options when it is run."""

import shlex
from pathlib import Path

import pytest

from dlexp.cli import main


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["generate", "pack"])
def test_the_hint_finds_the_users_own_config_from_any_folder(verb, numbered, capsys, monkeypatch):
    Path("mine/storage").mkdir(parents=True)
    Path("mine/storage/nfs.yaml").write_text("defaults: [posix]\n")
    Path("mine/site.yaml").write_text("defaults: [config, _self_]\nseed: 77\n")
    place = Path("written").absolute()
    words = {
        "generate": ["dataset=files", f"dataset.path={place}", "dataset.synthetic.count=2"],
        "pack": [str(numbered), str(place)],
    }[verb]
    assert main([verb, *words, "storage=nfs", "-cd", "mine", "-cn", "site"]) == 0
    hint = capsys.readouterr().out.partition("python -m dlexp ")[2].splitlines()[0]
    monkeypatch.chdir(place)
    assert main([*shlex.split(hint), "--cfg", "job"]) == 0
    config = capsys.readouterr().out
    assert "seed: 77" in config and f"path: {place}" in config
