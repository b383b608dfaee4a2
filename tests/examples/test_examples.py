"""Each example in the manual prints what the manual says, and the console's files are served."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

ROOT = Path(__file__).parents[2]
WEB = ROOT / "src/admin/console/web"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def printed_by(code):
    assert code.count("@localhost") == 1
    code = code.replace("@localhost", f"@127.0.0.1:{os.environ['AMQP_PORT']}")
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


OPENING, *SECTIONS = (ROOT / "docs/examples.md").read_text().split("\n## ")


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_example_prints_what_follows_it_each_time(section):
    [prelude], [code], [expected] = blocks(OPENING, "python"), blocks(section, "python"), blocks(section, "text")
    for _ in range(2):
        assert printed_by(prelude + code) == expected


def test_readme_example_gets_its_message_back():
    [code] = blocks((ROOT / "README.md").read_text(), "python")
    assert printed_by(code) == "Hello, world\n"


def test_console_is_served_whole():
    def get(path):
        return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{os.environ['HTTP_PORT']}/{path}").read()

    page = get("").decode()
    (version,) = set(re.findall(r"v-[0-9a-f]+/", page))
    assert page.replace(version, "") == (WEB / "index.html").read_text()
    files = [path for path in WEB.rglob("*") if path.suffix in {".css", ".js", ".mjs", ".svg"}]
    assert files
    for path in files:
        name = path.relative_to(WEB)
        assert get(name) == get(f"{version}{name}") == path.read_bytes(), path
