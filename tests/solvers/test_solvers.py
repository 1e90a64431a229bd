"""Programs in C, C++ and Fortran, built against the installed package by several compilers and MPIs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fulmen_export
import pytest
import torch
from jobs import BUILD, ROOT, Job, wait_until

HERE = Path(__file__).parent
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo", "-x", "OMP_NUM_THREADS=1"]
MPICH = Path(os.environ["FULMEN_MPICH"])
MPIEXEC = [MPICH / "bin/mpiexec", "-hosts", "localhost", "-iface", "lo", "-genv", "OMP_NUM_THREADS=1"]
MPIEXEC += ["-genv", "UCX_TLS=self,sm"]
FLANG = os.environ["FULMEN_FLANG"]
STRICT_C = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
STRICT_FORTRAN = [
    "-std=f2018",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-Wno-compare-reals",
    "-fcheck=bounds,mem,pointer",
]
# gfortran holds the module to the standard that nvfortran has in full, and gives it nvfortran's macro.
AS_NVFORTRAN = [*STRICT_FORTRAN, "-std=f2003", "-D__NVCOMPILER"]
WIDE = ["-fdefault-integer-8", "-fdefault-real-8"]
QUIET = "seed: 0\ntrainer: {accelerator: cpu, enable_progress_bar: false}\n"


def output(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, timeout=250, **options)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    output(ROOT / "scripts/env", "cmake", "--install", BUILD, "--prefix", folder / "first")
    moved = (folder / "first").rename(folder / "moved")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PKG_CONFIG_PATH", str(next(moved.rglob("pkgconfig"))))
        yield moved


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples/solvers", tmp_path_factory.mktemp("examples") / "solvers")
    output(sys.executable, "surrogates.py", cwd=folder)
    return folder


@pytest.fixture
def no_mpi_f08(monkeypatch):
    """Has Open MPI's compiler see `mpi` alone."""
    folders = [Path(flag.removeprefix("-I")) for flag in output("mpifort", "--showme:compile").split()]
    folder = next(folder for folder in folders if (folder / "mpi.mod").exists())
    hidden = shutil.copytree(folder, Path("mpi").absolute(), ignore=shutil.ignore_patterns("*f08*"))
    for flags in ("OMPI_CPPFLAGS", "OMPI_FCFLAGS"):
        monkeypatch.setenv(flags, f"-I{hidden}")
    Path("probe.f90").write_text("use mpi_f08\nend\n")
    probe = Job("mpifort", "-c", "probe.f90")
    assert probe.finish() == 1 and "mpi_f08.mod" in probe.err


def pkg_config(*words):
    return output("pkg-config", *words, "fulmen").split()


def weights(path):
    return {name: value.tolist() for name, value in torch.load(path, weights_only=True)["state_dict"].items()}


def test_the_library_exports_its_own_functions_and_needs_no_mpi(prefix):
    library = next(prefix.rglob("libfulmen_c.so.1"))
    exported = {
        line.split()[-1].split("@")[0] for line in output("nm", "-D", "--defined-only", library).splitlines()
    }
    declared = set(re.findall(r"\b(fulmen_\w+)\(", (prefix / "include/fulmen/c/fulmen.h").read_text()))
    assert exported - {"FULMEN_1", "FULMEN_2"} == declared
    assert "libmpi" not in output("ldd", library) and "MPI_" not in output("nm", "-Du", library)


def test_the_library_alone_runs_the_manuals_programs_with_no_config(prefix):
    library = next(prefix.rglob("libfulmen_c.so.1"))
    needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", output("readelf", "-d", library)))
    runtime = {"ld-linux-x86-64", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}
    assert all(name in runtime or name.startswith(("libc10", "libtorch")) for name in needed), needed

    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    fulmen_export.export(model, (torch.ones(2, 3),), "trained.pt2")
    expected = model.eval()(torch.arange(1.0, 7).view(2, 3)).flatten().tolist()
    page = (ROOT / "docs/deploying.md").read_text()
    for language, name in [("c", "infer.c"), ("fortran", "infer.f90")]:
        Path(name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.S)[1])
    output("gcc", *STRICT_C, "infer.c", *pkg_config("--cflags", "--libs"), "-o", "in_c")
    output(
        "gfortran", *pkg_config("--variable=fortran_source"), "infer.f90", *pkg_config("--libs"), "-o", "in_f"
    )
    Path("alone").mkdir()
    shutil.copy(library, "alone")
    before = sorted(os.listdir())
    # The second is one rank of a job whose others never come.
    for program, place in [
        ("./in_c", {}),
        ("./in_f", {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}),
    ]:
        job = Job(program, env={"LD_PRELOAD": "alone/libfulmen_c.so.1", **place}).succeed()
        assert list(map(float, job.out.split())) == pytest.approx(expected, abs=1e-6) and not job.err
    assert sorted(os.listdir()) == before


def test_the_optional_parts_load_only_when_a_config_asks_for_them(prefix):
    def create(config, library):
        Path("config.yaml").write_text(f"{QUIET}model: {{mlp: [4], loss: mse}}\n{config}")
        script = """if True:
            import ctypes, sys
            library, handle = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
            library.fulmen_last_error.restype = ctypes.c_char_p
            library.fulmen_create(ctypes.byref(handle), b"config.yaml", None, None)
            print(library.fulmen_last_error(), open("/proc/self/maps").read())
            library.fulmen_destroy(handle)"""
        return output(sys.executable, "-c", script, library)

    library = next(prefix.rglob("libfulmen_c.so.1"))
    for config, expected in [
        ("", {"libyaml-cpp"}),
        (f"trainer.remote_dir: file://{Path.cwd()}/remote", {"libyaml-cpp", "libarrow", "libcurl"}),
        (
            "loggers.MLFlowLogger: {tracking_uri: 'http://127.0.0.1:1', close_timeout: 0}",
            {"libyaml-cpp", "libcurl"},
        ),
    ]:
        seen = create(config, library)
        assert seen.startswith("b''") and set(re.findall("libyaml-cpp|libarrow|libcurl", seen)) == expected
    assert "a config needs yaml-cpp" in create("", Path(shutil.copy(library, ".")).absolute())


@pytest.mark.usefixtures("no_mpi_f08")
@pytest.mark.parametrize(("name", "steps"), [("heat", 3000), ("adjoint", 2000)])
def test_a_killed_fortran_solver_resumes_to_the_same_bits_and_has_learnt(prefix, examples, name, steps):
    cmake = [ROOT / "scripts/env", "env", "-u", "LDFLAGS", "CC=gcc", "FC=gfortran", "cmake"]
    output(
        *cmake, "-S", examples, "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_BUILD_TYPE=Release"
    )
    Job(*cmake, "--build", "build", "--target", name).succeed()

    def solve(folder):
        shutil.copytree(examples, folder, dirs_exist_ok=True)
        return Job(*MPIRUN, "-n", 2, Path("build", name).absolute(), cwd=folder)

    killed = solve("killed")
    wait_until(lambda: list(Path("killed/runs", name).rglob("*.ckpt")) or killed.process.poll() is not None)
    assert killed.process.poll() is None, killed.err
    killed.kill()
    Job.started.remove(killed)
    resumed, whole = solve("killed").succeed(), solve("whole").succeed()
    assert 0 < int(re.search(r"resuming from .* at step (\d+)", resumed.err)[1]) < steps
    assert resumed.lines("surrogate") == whole.lines("surrogate")
    assert float(whole.lines("surrogate")[0][-1]) < 0.05
    for file in ("checkpoints/last.ckpt", "metrics.csv"):
        read = weights if file.endswith("ckpt") else Path.read_text
        assert read(Path("killed/runs", name, file)) == read(Path("whole/runs", name, file))


@pytest.mark.usefixtures("no_mpi_f08")
def test_the_c_example_learns_when_make_builds_it(examples):
    output("make", "all", "CC=gcc", f"CFLAGS={' '.join(STRICT_C)}", cwd=examples)
    assert (examples / "heat").exists()
    assert float(Job(examples / "pendulum", cwd=examples).succeed().lines("surrogate")[0][-1]) < 0.05


@pytest.mark.usefixtures("prefix")
def test_the_same_data_gives_the_same_weights_in_each_language():
    shutil.copy(ROOT / "tests/fixtures/exported/block.pt2", ".")
    model = "model: {derive_evaluation: true, file: block.pt2, loss: mse}\n"
    Path("config.yaml").write_text(QUIET + model + "optimizer: {lr: 0.01}\n")
    Path("own.yaml").write_text(QUIET)
    flags = [
        *pkg_config("--cflags", "--libs"),
        f"-L{BUILD}/tests",
        f"-Wl,-rpath,{BUILD}/tests",
        "-lsolver_helpers",
    ]
    module = [*STRICT_FORTRAN, "-DFULMEN_MPI", *pkg_config("--variable=fortran_source")]
    output("mpicc", *STRICT_C, HERE / "same_data.c", *flags, "-o", "c")
    output("mpifort", *module, "-c")
    output("mpifort", HERE / "same_data.f90", "fulmen.o", *flags, "-o", "fortran")
    # LibTorch needs a later C++ library than the system's.
    runtime = Path(
        re.search(r"libstdc\+\+\S* => (\S+)", output("ldd", BUILD / "tests/libsolver_helpers.so"))[1]
    )
    cpp = [
        "-std=c++20",
        "-DOMPI_SKIP_MPICXX",
        HERE / "same_data.cpp",
        runtime,
        f"-Wl,-rpath,{runtime.parent}",
    ]
    output("mpicc", *cpp, *flags, "-o", "cpp")
    for program in ("c", "cpp", "fortran"):
        Job(*MPIRUN, "-n", 3, Path(program).absolute()).succeed()
    for parity in (0, 1):
        for other in ("c", "fortran", "own"):
            assert weights(f"{other}-{parity}.ckpt") == weights(f"cpp-{parity}.ckpt"), other
    assert weights("cpp-0.ckpt") != weights("cpp-1.ckpt")

    for file in Path().glob("c-*.ckpt"):
        file.unlink()
    output(MPICH / "bin/mpicc", "-cc=gcc", *STRICT_C, HERE / "same_data.c", *flags, "-o", "c")
    Job(*MPIEXEC, "-n", 3, "./c").succeed()
    for parity in (0, 1):
        assert weights(f"c-{parity}.ckpt") == weights(f"cpp-{parity}.ckpt")


def test_the_manuals_cpp_model_trains_behind_fortran(prefix):
    manual = (ROOT / "docs/solvers.md").read_text().split("## A model in C++")[1]
    model, targets = re.findall(r"```\w.*\n((?s:.*?))```", manual)
    Path("closure.cpp").write_text(model)
    Path("CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.25)
project(solver CXX Fortran)
find_package(fulmen REQUIRED)
add_executable(solver "{HERE}/closure.f90")
target_link_libraries(solver PRIVATE fulmen::fortran)
{targets}""")
    cmake = [ROOT / "scripts/env", "env", "FC=gfortran", "cmake"]
    Job(*cmake, "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}").succeed()
    Job(*cmake, "--build", "build").succeed(250)
    Path("config.yaml").write_text(QUIET + "trainer.max_steps: 8000")
    assert float(Job("build/solver", env={"OMP_NUM_THREADS": 1}).succeed().lines("ERROR")[0][0]) < 0.05


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x, n=None):
        return self.slope * x + 1 if n is None else (self.slope * x + 1, x + 100 * n.view(-1, 1, 1))


@pytest.fixture(scope="module")
def exported_lines(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    grid = torch.ones(5, 4, 3)
    for name, example in {
        "line": (grid,),
        "deep": (torch.ones(3, 2, *[1] * 12, 2),),
        "pair": (grid, torch.arange(5)),
    }.items():
        fulmen_export.export(Line(), example, folder / f"{name}.pt2")
        more = f"trainer.max_steps: 1\nmodel: {{file: {name}.pt2, loss: mse}}\noptimizer: {{lr: 0}}\n"
        (folder / f"{name}.yaml").write_text(QUIET + more)
    line = (folder / "line.yaml").read_text()
    (folder / "resume.yaml").write_text(line + "ckpt_path: saved.ckpt\n")
    for rank in (0, 1):
        (folder / f"rank-{rank}.yaml").write_text(line + f"trainer.default_root_dir: rank-{rank}\n")
    return folder


@pytest.fixture
def lines(exported_lines):
    shutil.copytree(exported_lines, ".", dirs_exist_ok=True)


def build(compiler, module_flags, source, *program_flags):
    """Builds the module and a program in the way of docs/solvers.md, and returns the program."""
    output(*compiler, *module_flags, "-c", *pkg_config("--variable=fortran_source"))
    output(*compiler, HERE / source, "fulmen.o", *program_flags, *pkg_config("--libs"), "-o", "program")
    return Path("program").absolute()


TRAPS = ["-O2", "-ffpe-trap=invalid,zero,overflow"]


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize(
    ("compiler", "module_flags", "program_flags"),
    [
        pytest.param("gfortran", [*STRICT_FORTRAN, "-O2"], TRAPS, id="gfortran"),
        pytest.param("gfortran", STRICT_FORTRAN, [*TRAPS, *WIDE], id="wide program"),
        pytest.param("gfortran", [*STRICT_FORTRAN, *WIDE], TRAPS, id="wide module"),
        pytest.param("gfortran", [*STRICT_FORTRAN, *WIDE], [*TRAPS, *WIDE], id="both wide"),
        pytest.param(FLANG, [], [], id="flang"),
    ],
)
def test_fortrans_arrays_and_errors(compiler, module_flags, program_flags):
    job = Job(build([compiler], module_flags, "arrays.f90", *program_flags))
    assert job.finish() == 1 and job.out.endswith("all is well\n"), job.err
    assert job.err.endswith("fulmen: error: log: the name is empty\n")


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("gfortran", AS_NVFORTRAN), (FLANG, ["-DFULMEN_F2003"])],
    ids=["gfortran", "flang"],
)
def test_the_module_needs_no_more_than_fortran_2003(compiler, flags):
    job = Job(build([compiler], flags, "fixed_ranks.f90"))
    assert job.finish() == 1 and job.out.endswith("all is well\n"), job.err
    assert "fulmen: error: stat must be an int32 or an int64\n" in job.err


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize("flags", [STRICT_FORTRAN, AS_NVFORTRAN], ids=["Fortran 2018", "Fortran 2003"])
def test_an_openmp_loop_predicts_and_differentiates_its_columns(flags):
    # The module is compiled without OpenMP, and with the check that stops a second thread in a procedure.
    program = build(["gfortran"], [*flags, "-fcheck=recursion"], "columns.f90", "-fopenmp")
    assert Job(program, env={"OMP_NUM_THREADS": 4}).succeed().out.endswith("all is well\n")


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize(
    "flags", [STRICT_FORTRAN, [*AS_NVFORTRAN, *WIDE]], ids=["plain module", "wide module"]
)
def test_a_wide_program_passes_communicators(flags):
    program = build(["mpifort"], [*flags, "-DFULMEN_MPI"], "communicators.F90", *WIDE, "-DWITH_MPI_F08")
    Job(*MPIRUN, "-n", 2, program).succeed()


@pytest.mark.usefixtures("lines", "no_mpi_f08")
def test_cmake_finds_that_the_compiler_is_that_of_an_mpi_without_mpi_f08(prefix):
    Path("CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.25)
project(solver Fortran)
find_package(fulmen REQUIRED)
add_executable(solver "{HERE}/communicators.F90")
target_link_libraries(solver PRIVATE fulmen::fortran)""")
    cmake = [ROOT / "scripts/env", "env", "-u", "LDFLAGS", "FC=mpifort", "cmake"]
    Job(*cmake, "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}").succeed()
    Job(*cmake, "--build", "build").succeed()
    Job(*MPIRUN, "-n", 2, "build/solver").succeed()


@pytest.mark.usefixtures("lines")
def test_mpich_with_gfortran():
    compiler = [MPICH / "bin/mpifort", "-fc=gfortran"]
    program = build(compiler, [*STRICT_FORTRAN, "-DFULMEN_MPI"], "communicators.F90", "-DWITH_MPI_F08")
    Job(*MPIEXEC, "-n", 2, program).succeed()


@pytest.mark.usefixtures("lines")
def test_mpich_with_flang():
    """MPICH's modules are gfortran's, so flang gets an `mpi` that is made of mpif.h, and no mpi_f08."""
    Path("mpi.f90").write_text("module mpi\ninclude 'mpif.h'\nend module\n")
    output(FLANG, f"-I{MPICH}/include", "-c", "mpi.f90")
    libraries = ["mpi.o", f"-L{MPICH}/lib", f"-Wl,-rpath,{MPICH}/lib", "-lmpifort", "-lmpi"]
    Job(*MPIEXEC, "-n", 2, build([FLANG], ["-DFULMEN_MPI"], "communicators.F90", *libraries)).succeed()
