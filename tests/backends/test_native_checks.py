"""Builds the C++ check in csrc/tests, and runs it optimised and under sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from rorqual.backends.cpu import _native

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TABLES = {
    "avx2": "kAvx2",
    "avx_vnni": "kAvxVnni",
    "avx512": "kAvx512",
    "avx512_vnni": "kAvx512Vnni",
}
# Joining the sources saves much of the time. Those with their own -m flags stay apart.
UNITY = ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]


def run(*command: str | Path) -> str:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    compiler = {"CXX": sysconfig.get_config_var("CXX")}  # By the name that the install calls it.
    env = compiler | dict(os.environ) | {"PATH": path, "CCACHE_BASEDIR": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder: Path, *options: str) -> Path:
    run("cmake", "-S", ROOT, "-B", folder, "-DRORQUAL_CHECK=ON", *options)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count() or 1))
    return folder / "check"


def build_sanitized(folder: Path, sanitizers: str) -> Path:
    flags = f"-Og -fsanitize={sanitizers} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    flags += " -Dalways_inline=nothrow"  # Instrumenting every inlined copy would take minutes.
    (folder / "empty.cpp").write_text("int main() {}\n")
    try:
        run(os.environ.get("CXX", "c++"), *flags.split(), folder / "empty.cpp", "-o", folder / "a")
        run(folder / "a")
    except AssertionError as error:
        pytest.skip(f"-fsanitize={sanitizers} does not work here: {error}")
    isas = _native.available_isas()  # Only what can run.
    sets = [f"-DRORQUAL_AVX512={'avx512' in isas}", f"-DRORQUAL_AVX_VNNI={'avx-vnni' in isas}"]
    return build(folder, "-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_CXX_FLAGS={flags}", *sets, *UNITY)


def beside_the_install():
    """An empty folder from which ccache finds what the install, or an earlier run, compiled."""
    (ROOT / "build").mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="check-", dir=ROOT / "build")


@pytest.fixture
def folder():
    with beside_the_install() as path:
        yield Path(path)


@pytest.fixture(scope="module")
def optimised():
    with beside_the_install() as path:
        yield build(Path(path))


def test_every_instruction_set_and_schedule_gives_the_same_bits(optimised):
    run(optimised)


def test_no_memory_errors_or_undefined_behaviour(optimised, folder):
    check = build_sanitized(folder, "address,undefined,float-cast-overflow")
    assert run(check) == run(optimised), "the digest depends on the optimiser"


def test_arm_gives_the_same_bits(optimised, folder):
    compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if not (compiler and emulator):
        assert not os.environ.get("CI") or platform.machine() != "x86_64", "CI must have these"
        pytest.skip("it needs Debian's g++-aarch64-linux-gnu and qemu-user")
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    linking = [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    check = build(folder, *target, *linking, *UNITY)
    sets, *results = run(emulator, "-cpu", "max", check).splitlines()
    assert sets == "instruction sets: i8mm neon portable"
    assert results == run(optimised).splitlines()[1:]
    older = run(emulator, "-cpu", "cortex-a72", check, "references")
    assert older.startswith("instruction sets: portable\n")
    graviton2 = run(emulator, "-cpu", "neoverse-n1", check, "references")
    assert graviton2.startswith("instruction sets: neon portable\n")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 Linux")
def test_avx_vnni_gives_the_same_bits_even_where_it_must_be_emulated(optimised):
    assert " avx-vnni " in run(optimised, "--emulate-avx-vnni", "programs")


def test_no_data_races(folder):
    run(build_sanitized(folder, "thread"), "schedules")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 ELF")
@pytest.mark.parametrize(("isa", "table"), TABLES.items())
def test_vector_code_is_reached_only_through_its_table(optimised, isa, table):
    """The linker could pick any other exported function for a CPU that cannot run it."""
    [file] = optimised.parent.rglob(f"{isa}.cpp.o")
    symbols = run("nm", "--demangle", "--extern-only", "--defined-only", file).splitlines()
    assert [line.split(maxsplit=2)[2] for line in symbols] == [f"rorqual::{table}"]
