"""The command line, beside the NumPy script that a user would run instead. Each run is a whole process."""

import compileall
import json
import subprocess
import sys
from functools import partial

import numpy as np

import ndfold as nf
from benchmarks.breadth_sides import GIBIBYTES, mapped, signed

PREAMBLE = "import sys, numpy as np; x, *others = (np.load(each, mmap_mode='r') for each in sys.argv[1:]); "
DESCRIBE = (
    "print(x.min(), x.max(), x.mean(), x.std(), np.sqrt(np.vecdot(x, x).sum()),"
    " np.isnan(x).sum(), np.isinf(x).sum(), (x == 0).sum())"
)
DIFF = (
    "[y] = others; d = x - y; nx, ny, nd = (np.sqrt(np.vecdot(a, a).sum()) for a in (x, y, d));"
    "print(np.count_nonzero(d), abs(d).max(), nd / ny, np.vecdot(x, y).sum() / nx / ny)"
)
LOGSUMEXP = "m = x.max(1); np.savetxt(sys.stdout, m + np.log(np.exp(x - m[:, None]).sum(1)))"
GROUPS = "[k] = others; np.savetxt(sys.stdout, [x[k == each].mean(0) for each in range(k.max() + 1)])"


def printed(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert not done.stderr, done.stderr
    return done.stdout


def numbers(text):
    return np.array(text.split(), float)


def command(*arguments):
    return numbers(printed("-m", "ndfold", *arguments))


def figures(keys, *arguments):
    [record] = json.loads(printed("-m", "ndfold", *arguments, "--json")).values()
    return tuple(float(record[key]) for key in keys.split())


def script(text, *paths, parsed=numbers):
    return {"NumPy": lambda: parsed(printed("-c", PREAMBLE + text, *paths))}


def one_by_one(text):
    return tuple(numbers(text))


def describing(path):
    keys = "min max mean std norm2 nan inf zeros"
    return partial(figures, keys, "describe", path), script(DESCRIBE, path, parsed=one_by_one)


def casting(path, target):
    def written(_):
        sample = mapped(target)[::100].copy()
        target.unlink()
        return sample

    return (
        lambda: written(command("convert", path, target, "--dtype", "float16", "--overwrite")),
        script(f"np.save({str(target)!r}, x.astype('float16'))", path, parsed=written),
    )


def jobs(data):
    compileall.compile_dir(nf.__path__[0], quiet=1)  # as an installer does
    matrix, other = data.matrix(GIBIBYTES), signed(data)
    classes = data.derived("classes", matrix, lambda x: np.random.default_rng(0).permutation(len(x)) % 10)
    return {
        "ndfold describe": describing(matrix),
        "ndfold describe, 4 MiB": describing(data.matrix(2**-8)),
        "ndfold diff": (
            partial(figures, "outside max_diff rel_norm2 cosine", "diff", matrix, other),
            script(DIFF, matrix, other, parsed=one_by_one),
        ),
        "ndfold reduce logsumexp": (
            partial(command, "reduce", "logsumexp", other, "--axis", "1"),
            script(LOGSUMEXP, other),
        ),
        "ndfold reduce mean --by": (
            partial(command, "reduce", "mean", matrix, "--by", classes),
            script(GROUPS, matrix, classes),
        ),
        "ndfold convert --dtype": casting(matrix, data.folder / "converted.npy"),
    }
