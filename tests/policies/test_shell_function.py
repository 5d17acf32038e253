import random
import subprocess

from harness.prerequisites import require_program
from policies.functions.shell import matches_patterns, parse_commands

PATTERNS = ["git status *", "git diff", "ls *", "grep *", "printf *", "test *", "eval *"]


def generate_commands(count):
    """Yield commands that can start only the stubs `listed` and `unlisted`, and write only in the working directory."""
    generator = random.Random(1)
    literal = ["a", "-l", "'a b'", '"a;b"', r"a\ b", r"\;", "'$(unlisted)'", "''", "a~1", "a#b", "a=b", "unlisted", "é"]
    literal += ["'\nunlisted'", r'"\""', r'"a\.b"', r"\\", r"\ ", "==", "2"]
    special = ["$(unlisted)", "`unlisted`", '"$(unlisted)"', "<(unlisted)", ">out", "$HOME", "*", "~", "{a,b}", "a=~"]
    special += ["#", "'", '"', "\\", "\\\n", "\n", "\r", ";", "&", "|", "(", ")"]
    for _ in range(count):
        parts = []
        for _ in range(generator.randint(1, 3)):
            parts.append(generator.choice(["listed"] * 9 + ["'listed'", r"l\isted", "unlisted", "A=1 listed"]))
            for _ in range(generator.randint(0, 3)):
                parts += [generator.choice([" ", " ", " ", "\t", ""]), generator.choice(literal * 5 + special)]
            parts.append(generator.choice([";", " && ", " | ", "\n", " ;\n", " &&\n"]))
        yield "".join(parts[:-1])


def test_accepted_commands_start_only_the_listed_program_with_the_parsed_words(tmp_path):
    bash = require_program("bash")
    stub_directory, working_directory, log_path = tmp_path / "bin", tmp_path / "work", tmp_path / "log"
    stub_directory.mkdir()
    working_directory.mkdir()
    for name in ("listed", "unlisted"):
        stub = stub_directory / name
        # One write for each process, so that the records of a pipeline do not interleave.
        stub.write_text(f'#!/bin/sh\nr={name}\nfor a; do r="$r\x1f$a"; done\nprintf "%s\x1e" "$r" >> "$LOG"\n')
        stub.chmod(0o755)
    accepted = [command for command in sorted(set(generate_commands(700))) if matches_patterns(command, ["listed *"])]
    assert 150 < len(accepted) < 500
    environment = {"PATH": str(stub_directory), "HOME": str(working_directory), "LOG": str(log_path)}
    for command in accepted:
        log_path.write_text("")
        arguments = [bash, "--norc", "-c", command]
        subprocess.run(arguments, env=environment, cwd=working_directory, stdin=subprocess.DEVNULL, check=True)
        started = [record.split("\x1f") for record in log_path.read_text().split("\x1e")[:-1]]
        assert {words[0] for words in started} == {"listed"}, command
        assert sorted(started) == sorted(parse_commands(command)), command
    assert list(working_directory.iterdir()) == []


def test_literal_commands_match():
    commands = [
        "git status",
        "git  'status' --short",
        "git diff && ls -la /srv | grep -E '^a.*$' || ls;",
        'grep -rn "def main" src\nls HEAD~1',
        r'grep "a\|b" file',
    ]
    assert [command for command in commands if not matches_patterns(command, PATTERNS)] == []


def test_other_commands_do_not_match():
    commands = ["", " ", "git", "git diff --output=x", "git statusx", "'git status'", "ls; other", "ls &", "(ls)"]
    commands += ["ls *", "ls ~", "ls $A", "ls > out", "ls 2>&1", "A=1 ls", "ls 'open", "ls &&", "ls ;; ls", "ls\0"]
    commands += ["ls # note", "ls \ud800", "eval ls", "printf -v 'a[$(other)]' x", "test -v 'a[$(other)]'"]
    commands += ["ls " + "a" * 2**20]
    assert [command for command in commands if matches_patterns(command, PATTERNS)] == []


def test_only_an_unquoted_trailing_asterisk_is_a_wildcard():
    assert matches_patterns("ls '*'", ["ls '*'"])
    assert not matches_patterns("ls a", ["ls '*'", "* a", "l*", "", "ls 'open"])
