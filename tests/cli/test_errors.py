import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import ndfold as nf
from ndfold.cli.main import main
from ndfold.cli.messages import message
from ndfold.errors import Message, Parameter, Remedy


@pytest.fixture(autouse=True)
def bad_files(x):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    Path("notes\x9b2J.txt").write_text("hello")
    Path("vast.tns").write_text(f"{2**30} {2**30} 3\n")
    os.mkdir("hollow")
    np.save("objects.npy", np.array([{}]))
    np.save("words.npy", np.array(["a"]))
    np.save("complex.npy", np.array([1j]))
    np.save("large.npy", np.full(4, 2**62))
    np.lib.format.open_memmap("wide.npy", "w+", "float32", (4096, 4096))


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("", "COMMAND"),
        ("describe missing.npy", "missing.npy: No such file"),
        ("describe cut.npy", "cut.npy is truncated"),
        ("describe objects.npy", "objects.npy.*pickled"),
        ("describe words.npy", "words.npy"),
        ("describe hollow", "hollow.*folder"),
        ("describe none*.npy", "No file matches none"),
        ("describe x.npy y.npy", "y.npy has shape.*x.npy"),
        ("describe x.npy --shape 3", "--raw"),
        ("describe x.npy --raw wide", "--raw.*wide"),
        ("describe x.npy --raw f8 --shape 3", "--offset 0"),
        ("describe x.npy --storage-option hunter2", r"KEY=VALUE \(see"),
        ("describe nonsense://bucket/x.npy", "nonsense://bucket/x.npy.*not known"),
        ("describe x.npy --axis 3", "x: --axis 3 is out of range"),
        ("describe x.npy --axis 0,-3", "--axis.*twice"),
        ("describe vast.tns --axis 0", "1,073,741,824 slices.*ndfold reduce"),
        ("describe x.npy --quantiles 50", "--quantiles.*from 0 to 1.*'50'"),
        ("describe x.npy --quantiles nan", "--quantiles.*from 0 to 1"),
        ("describe --quantiles x.npy", "--quantiles.*'x.npy'"),
        ("describe x.npy --html y.npy --overwrite", "must end in .html.*y.npy"),
        ("describe x.npy --html nowhere/out.html", "nowhere/out.html: No such file"),
        ("describe wide.npy --html out.html --memory-limit 1kB", "--memory-limit"),
        ("reduce quantile x.npy", "--q"),
        ("reduce top_k x.npy --k 6", "x.npy: --k must be from 0 to 5"),
        ("reduce top_k x.npy --k 1 --axis 0,1", "top_k works along one axis"),
        ("reduce median complex.npy", "complex.npy.*complex128"),
        ("reduce cross_entropy x.npy y.npy", "x.npy and y.npy.*integers"),
        ("convert x.npy", "OUT"),
        ("convert x.npy out.csv", "out.csv.*zarr"),
        ("convert x.npy y.npy", "y.npy exists.*--overwrite"),
        ("convert x.npy out.npy --chunks 2", "Zarr.*--chunks"),
        ("convert x.npy out.zarr --chunks 2,2", r"--chunks must.*\(3, 4, 5\)"),
        ("convert x.npy out.zarr --dtype U3", "U3"),
        ("convert model.safetensors out.zarr --chunks 2,2,2", "--chunks has 3"),
        ("convert model.safetensors out.npy", "--name is needed.*'weight'"),
        ("convert model.safetensors out.h5 --out-name w", "--out-name.*--name"),
        ("convert model.safetensors out.h5 --dtype complex64", "--dtype complex64"),
        ("convert model.safetensors out.npy --name half", "--dtype float32"),
        ("reduce sum x.npy --out-name total", "-o is needed"),
        ("describe notes\x9b2J.txt", r"notes\\x9b2J.txt.*unknown format"),
        ("describe two\nlines.npy", r"two\\nlines.npy"),
        ("describe x.npy --\x1b[2J", r"unrecognized arguments: --\\x1b"),
        ("describe model.safetensors --name wte", "model.safetensors.*'wte'"),
        ("describe x.npy --backend abacus", "--backend.*abacus"),
        ("describe x.npy --memory-limit plenty", "--memory-limit.*plenty"),
        ("reduce total x.npy", "NAME.*total"),
        ("reduce sum model.safetensors", "model.safetensors.*--name .*'weight'"),
        ("reduce sum x.npy --axis 3", "x.npy: --axis 3"),
        ("reduce sum x.npy --axis 2,-1", "--axis.*twice"),
        ("reduce sum x.npy --axis last", "--axis.*last"),
        ("reduce sum x.npy --ddof 1", "--ddof"),
        ("reduce sum x.npy -o y.npy", "y.npy exists.*--overwrite"),
        ("reduce sum x.npy -o out.csv", "out.csv"),
        ("reduce sum x.npy -o nowhere/out.npy", "nowhere/out.npy: No such file"),
        ("reduce sum large.npy -o out.npy", "large.npy: "),
        ("reduce sum wide.npy --memory-limit 1kB -o out.npy", "--memory-limit"),
        ("reduce logsumexp complex.npy", "complex.npy.*complex128"),
        ("reduce min model.safetensors --name empty", "model.safetensors.*empty axis"),
        ("reduce match_condition x.npy", "--condition"),
        ("reduce match_condition x.npy --condition 16", "--condition.*16"),
        ("reduce match_condition x.npy --condition gt", "--value"),
        ("reduce vecdot x.npy", "FILE2"),
        ("reduce vecdot x.npy large.npy", "x.npy and large.npy.*broadcast"),
        ("reduce vecdot x.npy model.safetensors", "model.safetensors.*--name2"),
    ],
)
def test_bad_input_gives_one_line_and_no_file(ndfold, line, pattern):
    before = set(os.listdir())
    status, out, err = ndfold(line)
    assert status != 0 and out == ""
    assert err.startswith("ndfold: ") and err.removesuffix("\n").isprintable()
    assert re.search(pattern, err)
    assert not re.search(r"nf\.|[a-z]=|memory_limit", err), "speaks of Python rather than flags"
    assert set(os.listdir()) == before


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("describe wide.npy --memory-limit 1kB", "Raise the limit."),
        ("diff wide.npy wide.npy --memory-limit 1kB", "Raise the limit."),
        ("reduce sum wide.npy --memory-limit 1kB", "Raise the limit."),
        ("describe tall.npy --axis 1 --memory-limit 1MB", "Raise the limit."),
        ("reduce softmax wide.npy --memory-limit 32MiB", "Write it to a file with -o instead."),
    ],
)
def test_a_refusal_advises_only_what_the_command_can_do(ndfold, line, advice):
    np.lib.format.open_memmap("tall.npy", "w+", "float64", (250_000, 1))
    assert ndfold(line).err.endswith(f". {advice}\n")


def test_a_path_is_not_taken_for_advice(ndfold):
    assert "name=a/offset=0/chunks=*.npy" in ndfold("describe name=a/offset=0/chunks=*.npy").err


@pytest.mark.parametrize(
    "name", ["pass overwrite=True", "so a name is needed", "memory_limit is with nf.save"]
)
def test_a_path_that_reads_like_advice_is_unchanged(capsys, name):
    np.save(f"{name}.npy", np.arange(3))
    assert main(["convert", "x.npy", f"{name}.npy"]) == 1
    assert capsys.readouterr().err == f"ndfold: {name}.npy exists. To replace it, pass --overwrite.\n"


def test_an_error_from_a_worker_keeps_its_parameter():
    loss = nf.cross_entropy(nf.zeros((2, 3)), nf.asarray([0, -1]))
    with (
        nf.cluster("laptop", n_workers=1),
        pytest.raises(IndexError, match=r"pass ignore_index=\.$") as raised,
    ):
        loss.compute()
    assert message(raised.value).endswith("pass --ignore-index.")


def test_a_refusal_pickles_with_its_remedy():
    result = nf.open("wide.npy") + 1
    with nf.options(memory_limit="32MiB"), pytest.raises(nf.MemoryLimitError) as raised:
        refusal = result.explain().refusal
        result.compute()
    error = pickle.loads(pickle.dumps(raised.value))
    assert type(refusal) is str and str(error) == refusal
    assert {Parameter("memory_limit"), Remedy.SAVE_RESULT} < set(error.args[0].parts)


@pytest.mark.parametrize("remedy", Remedy)
def test_each_remedy_has_words_for_the_command_line(remedy):
    assert not re.search(r"nf\.|[a-z]=|\(", message(ValueError(Message(remedy))))
