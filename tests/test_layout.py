"""The layers of the import graph, checked transitively from the source."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import crispseg

PACKAGE = Path(crispseg.__file__).parent
# Lowest first. The modules at the package's root lie below every layer.
LAYERS = ["structures", "media", "visualization", "datasets", "models", "evaluation"]
LAYERS += ["inference", "training", "exporting", "cli"]
ENTRY_POINTS = {"crispseg", "crispseg.__main__"}
# `Instances` reads and draws its image, through imports inside its methods.
UPWARD_IMPORTS = {"crispseg.structures.instances": ("crispseg.media", "crispseg.visualization")}
PYTORCH_LAYERS = {"models", "training", "exporting"}
PYTORCH_MODULES = {"crispseg.inference.runtimes.pytorch"}
LAZY_LIBRARIES = {"torch", "torchvision", "timm", "accelerate", "transformers", "jinja2"}


def find_imports(node, include_lazy):
    """Yield imported names. Lazy imports are those in functions or under `TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    if include_lazy or not (is_type_checking or isinstance(node, ast.FunctionDef)):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from find_imports(child, include_lazy)


def get_parents(module):
    return [module.rsplit(".", count)[0] for count in range(1, module.count(".") + 1)]


@cache
def build_graph(package, include_lazy):
    """Map each module to the package's modules and the libraries that it imports."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for file in package.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    assert files

    def resolve_module(name):
        return next((x for x in (name, *get_parents(name)) if x in files), name.split(".")[0])

    return {
        module: set(map(resolve_module, find_imports(ast.parse(file.read_bytes()), include_lazy)))
        for module, file in files.items()
    }


def find_reachable(graph, module):
    """Return each module that importing `module` runs, with the chain of imports to it."""
    chains, queue = {module: module}, [module]
    for importer in queue:
        for name in (graph.get(importer, set()) | set(get_parents(importer)[:-1])) - set(chains):
            chains[name] = f"{chains[importer]} -> {name}"
            queue.append(name)
    return chains


def get_layer(module):
    return module.split(".")[1] if "." in module else None


def get_rank(module):
    if module in ENTRY_POINTS:
        return len(LAYERS)
    return LAYERS.index(get_layer(module)) if get_layer(module) in LAYERS else -1


def find_upward_imports(package):
    graph = {
        module: {name for name in names if not name.startswith(UPWARD_IMPORTS.get(module, ()))}
        for module, names in build_graph(package, include_lazy=True).items()
    }
    return [
        chain
        for module in graph
        for name, chain in find_reachable(graph, module).items()
        if get_rank(name) > get_rank(module) and get_layer(module) != "cli"  # It uses the root API.
    ]


def find_eager_library_imports(package):
    graph = build_graph(package, include_lazy=False)
    return [
        chain
        for module in graph
        if get_layer(module) not in PYTORCH_LAYERS and module not in PYTORCH_MODULES
        for name, chain in find_reachable(graph, module).items()
        if name in LAZY_LIBRARIES
    ]


def test_every_package_is_a_layer():
    assert {file.parent.name for file in PACKAGE.glob("*/*.py")} == set(LAYERS)


def test_no_module_reaches_a_higher_layer():
    assert find_upward_imports(PACKAGE) == []


def test_pytorch_free_modules_do_not_reach_pytorch_or_jinja_on_import():
    assert find_eager_library_imports(PACKAGE) == []


def test_module_level_imports_have_no_cycle():
    TopologicalSorter(build_graph(PACKAGE, include_lazy=False)).prepare()  # Raises CycleError.


def test_benchmarks_and_recipes_do_not_import_tests():
    for name in "benchmarks", "recipes":
        graph = build_graph(Path(__file__).parents[1] / name, include_lazy=True)
        assert [module for module, names in graph.items() if "tests" in names] == []


def test_indirect_violations_are_detected(tmp_path):
    sources = {
        "errors.py": "def run():\n    from crispseg.inference import model",
        "inference/model.py": "import crispseg.inference.runtimes.pytorch",
        "inference/runtimes/pytorch.py": "try:\n    from torch import nn\nfinally:\n    pass",
        "media/images.py": "from crispseg.errors import run",
    }
    for name, source in sources.items():
        (file := tmp_path / "crispseg" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    chain = "crispseg.media.images -> crispseg.errors -> crispseg.inference.model"
    assert chain in find_upward_imports(tmp_path / "crispseg")
    assert find_eager_library_imports(tmp_path / "crispseg") == [
        "crispseg.inference.model -> crispseg.inference.runtimes.pytorch -> torch"
    ]
