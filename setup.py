"""Build the extension modules of knn_native._native: the shared ones once, and the kernels once per instruction set.

KNN_NATIVE_BUILD_ISAS=a,b   build only these instruction sets (ISAs) and the baseline
KNN_NATIVE_BUILD_ISAS=all   build every ISA. This is the default, except that an editable install builds only the
                            baseline and the fastest ISA of the host CPU, which is never amx.
KNN_NATIVE_OPENMP=0|1       disable or require OpenMP; by default it is used if it links
KNN_NATIVE_CHECKED=1        enable Cython's bounds and None checks
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

# The modules that do not depend on the ISA, as paths in src/.
SHARED_MODULES = [
    "bindings/checksum",
    "bindings/common",
    "bindings/cpu",
    "bindings/enums",
    "bindings/query_plan",
    "runtime/pool",
]

EMPTY_PROBE = "int probe(void) { return 0; }"
OPENMP_PROBE = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }"
AMX_PROBE = "#include <immintrin.h>\nvoid probe(void) { _tile_dpbsud(0, 1, 2); }"


class Isa(NamedTuple):
    """The compiler options of one instruction set."""

    macros: list[str]  # for src/simd/vector.h
    gcc_flags: list[str]  # also for Clang
    msvc_flags: list[str]
    base: str | None = None  # if set, only the scan is compiled, and the rest is imported from this ISA's module
    probe: str = EMPTY_PROBE  # C source that must compile with `gcc_flags`
    is_linux_only: bool = False


AVX2_FLAGS = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
X86_ISAS = {
    "avx2": Isa(["KNN_BITS=256"], AVX2_FLAGS, ["/arch:AVX2"]),
    "avxvnni": Isa(["KNN_BITS=256", "KNN_VNNI"], [*AVX2_FLAGS, "-mavxvnni"], ["/arch:AVX2"], base="avx2"),
    "avx512": Isa(["KNN_BITS=512"], AVX512_FLAGS, ["/arch:AVX512"]),
    "avx512vnni": Isa(["KNN_BITS=512", "KNN_VNNI"], [*AVX512_FLAGS, "-mavx512vnni"], ["/arch:AVX512"], base="avx512"),
    "amx": Isa(
        ["KNN_BITS=512", "KNN_VNNI", "KNN_AMX"],
        [*AVX512_FLAGS, "-mavx512vnni", "-mamx-tile", "-mamx-int8"],
        [],
        base="avx512",
        probe=AMX_PROBE,
        is_linux_only=True,
    ),
}
ARM_ISAS = {"dotprod": Isa(["KNN_DOTPROD"], ["-march=armv8.2-a+dotprod"], [], base="baseline")}
ISAS_BY_ARCHITECTURE = {"x86_64": X86_ISAS, "amd64": X86_ISAS, "aarch64": ARM_ISAS, "arm64": ARM_ISAS}

# Contracting a * b + c into one rounding would change the exact distances.
MSVC_FLAGS = ["/O2", "/fp:precise"]
GCC_FLAGS = ["-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
# Clang would merge sin and cos into sincos, which on macOS may round differently from the reference's two calls.
GCC_FLAGS += ["-fno-builtin-sin", "-fno-builtin-cos"]
# A kernel module is one translation unit of inline functions, and exceeds GCC's default inlining limits. Without the
# first three options, calls remain in the inner loops. The last stops GCC from converting a loop over an array of
# vectors to a memcpy, which would keep that array out of the registers.
GCC_INLINING_FLAGS = [
    "--param=inline-unit-growth=400",
    "--param=large-function-growth=400",
    "--param=early-inlining-insns=60",
    "-fno-tree-loop-distribute-patterns",
]

IS_CHECKED = os.environ.get("KNN_NATIVE_CHECKED") == "1"
CYTHON_DIRECTIVES = {
    "language_level": 3,
    "boundscheck": IS_CHECKED,
    "nonecheck": IS_CHECKED,
    "wraparound": False,
    "cdivision": True,
    "cpow": True,
    "auto_pickle": False,
    "freethreading_compatible": True,
}


def list_platform_isas(platform: str) -> dict[str, Isa]:
    """Return the ISAs of `platform`. In a universal macOS build, an ISA's flags apply only to its architecture."""
    tokens = platform.replace("universal2", "x86_64 arm64").replace("-", " ").split()
    architectures = [token for token in dict.fromkeys(tokens) if token in ISAS_BY_ARCHITECTURE]
    isas = {"baseline": Isa([], [], [])}
    for architecture in architectures:
        for name, isa in ISAS_BY_ARCHITECTURE[architecture].items():
            if isa.is_linux_only and "linux" not in tokens:
                continue
            if len(architectures) > 1:
                scoped_flags = [token for flag in isa.gcc_flags for token in (f"-Xarch_{architecture}", flag)]
                isa = isa._replace(gcc_flags=scoped_flags)
            isas[name] = isa
    return isas


ISAS = list_platform_isas(os.environ.get("ARCHFLAGS") or sysconfig.get_platform())


def create_extension(path: str) -> Extension:
    return Extension(
        f"knn_native._native.{Path(path).name}",
        [f"src/{path}.pyx"],
        include_dirs=["src", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        depends=[header.as_posix() for header in Path("src").rglob("*.h")],
    )


def get_short_name(extension: Extension) -> str:
    return extension.name.rpartition(".")[2]


class BuildKernels(build_ext):
    """Selects the ISAs, then translates and compiles their modules and the shared ones."""

    def run(self) -> None:
        declared_extensions = list(self.extensions)
        super().run()
        # A module left by an earlier build would still be imported, although its sources may have changed.
        for extension in declared_extensions:
            if extension not in self.extensions:
                Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)

    def build_extensions(self) -> None:
        self.parallel = min(os.cpu_count() or 1, len(self.extensions))
        self.set_compiler_flags()
        skipped_isas = ISAS.keys() - self.select_isas()
        self.extensions[:] = [
            extension for extension in self.extensions if get_short_name(extension) not in skipped_isas
        ]
        self.translate_extensions(self.extensions)
        super().build_extensions()

    @property
    def is_msvc(self) -> bool:
        return self.compiler.compiler_type == "msvc"

    def has_flags(self, flags: list[str], source: str = EMPTY_PROBE) -> bool:
        """Return whether `source` compiles and links with `flags`."""
        with tempfile.TemporaryDirectory() as directory:
            probe_path = Path(directory, "probe.c")
            probe_path.write_text(source)
            try:
                objects = self.compiler.compile([str(probe_path)], output_dir=directory, extra_postargs=flags)
                self.compiler.link_shared_object(objects, str(Path(directory, "probe.so")), extra_postargs=flags)
            except CCompilerError:
                return False
        return True

    def find_openmp_flags(self) -> list[str]:
        setting = os.environ.get("KNN_NATIVE_OPENMP")
        if setting == "0":
            return []
        if self.is_msvc:
            return ["/openmp"]
        if setting == "1" or self.has_flags(["-fopenmp"], OPENMP_PROBE):
            return ["-fopenmp"]
        return []

    def set_compiler_flags(self) -> None:
        has_inlining_flags = not self.is_msvc and self.has_flags(["-Werror", *GCC_INLINING_FLAGS])
        for extension in self.extensions:
            name = get_short_name(extension)
            flags = list(MSVC_FLAGS if self.is_msvc else GCC_FLAGS)
            if name in ISAS:
                flags += ISAS[name].msvc_flags if self.is_msvc else ISAS[name].gcc_flags
                flags += [f"-D{macro}" for macro in ISAS[name].macros]
                flags += GCC_INLINING_FLAGS if has_inlining_flags else []
            elif name == "pool":
                openmp_flags = self.find_openmp_flags()
                flags += openmp_flags
                extension.extra_link_args = [] if self.is_msvc else openmp_flags
            extension.extra_compile_args = flags

    def select_isas(self) -> set[str]:
        """Return the ISAs to build: those requested that the compiler supports, their bases, and the baseline."""
        setting = os.environ.get("KNN_NATIVE_BUILD_ISAS")
        names = []
        for name, isa in ISAS.items():
            if setting not in (None, "all") and name not in setting.split(","):
                continue
            if self.is_msvc or self.has_flags(isa.gcc_flags, isa.probe):
                names.append(name)
            else:
                self.warn(f"this compiler cannot target {name}")
        if setting is None and self.editable_mode:
            host_names = [name for name in self.detect_host_isas() if name in names]
            names = host_names[-1:] or names
        return {"baseline", *names, *(ISAS[name].base or name for name in names)}

    def detect_host_isas(self) -> list[str]:
        """Return the host CPU's ISAs, slowest first, or [] if the `cpu` module cannot run, as when cross-compiling."""
        extension = self.ext_map["knn_native._native.cpu"]
        self.translate_extensions([extension])
        self.build_extension(extension)
        directory = os.path.abspath(os.path.dirname(self.get_ext_fullpath(extension.name)))
        # A subprocess, because Windows cannot replace a module that this process has loaded.
        script = f"import sys; sys.path.insert(0, {directory!r}); import cpu; print(*cpu.list_supported_isas())"
        process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
        return process.stdout.split() if process.returncode == 0 else []

    def translate_extensions(self, extensions: list[Extension]) -> None:
        """Replace each extension's Cython source with the generated C file."""
        translated_extensions = cythonize(
            extensions,
            include_path=["src", "."],
            build_dir="build/checked" if IS_CHECKED else "build/cython",
            nthreads=self.parallel if sys.platform == "linux" else 0,
            compiler_directives=CYTHON_DIRECTIVES,
        )
        sources_by_name = {extension.name: extension.sources for extension in translated_extensions}
        for extension in extensions:
            extension.sources = sources_by_name[extension.name]


if __name__ == "__main__":
    # The modules that take longest to compile come first, which balances the parallel jobs.
    isa_modules = [f"isa/{name}" for name in sorted(ISAS, key=lambda name: ISAS[name].base is not None)]
    setup(
        cmdclass={"build_ext": BuildKernels},
        ext_modules=[create_extension(path) for path in isa_modules + SHARED_MODULES],
    )
