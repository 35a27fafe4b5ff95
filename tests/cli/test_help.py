"""Every command has help, and the examples in it are command lines that ndfold accepts."""

import re
import shlex

import pytest

from ndfold.cli.main import _parser
from ndfold.cli.reduce import OPERATIONS


@pytest.mark.parametrize("command", ["describe", "diff", "reduce", "convert", "cluster"])
def test_examples_parse(ndfold, command):
    status, out, _ = ndfold(f"{command} --help")
    examples = re.findall(rf"^  ndfold ({command} .*)", out, re.MULTILINE)
    assert status == 0
    assert examples
    for example in examples:
        _parser().parse_args(shlex.split(example))


@pytest.mark.parametrize("name", OPERATIONS)
def test_usage_of_a_reduction_has_all_that_is_required(ndfold, name):
    usage = ndfold(f"reduce {name} --help").out.splitlines()[0]
    values = {"CONDITION": "nan", "Q,Q": "0.5", "N": "1"}
    words = re.sub(r"^usage: ndfold|\[.*?\]", "", usage).split()
    assert _parser().parse_args([values.get(word, word) for word in words]).operation == name
