import graphlib
import subprocess
import sys

import grimp
import pytest

from codriver.errors import UsageError
from codriver.extras import require_extra


def test_modules_have_no_import_cycle():
    """The graph includes imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("codriver", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "codriver.bridge.models.protocol" in imports["codriver.bridge.services"]
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError with the modules.


def test_missing_extra_names_its_requirements():
    expected = r"absent_module.*-m pip install 'irctokens>=2'$"
    with pytest.raises(UsageError, match=expected), require_extra("irc"):
        __import__("absent_module")


def test_importing_the_model_layer_leaves_httpx_intact():
    script = "import sys, codriver.bridge.services; assert None not in sys.modules.values()"
    subprocess.run([sys.executable, "-c", script], check=True)
