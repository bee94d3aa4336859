"""The files and commands of docs/tutorial.md."""

import re
from pathlib import Path

PAGE = (Path(__file__).parent.parent / "docs/tutorial.md").read_text()


def write_files(folder):
    for text, name in re.findall(r"```(?:python|yaml)\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(text)


def commands():
    return "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
