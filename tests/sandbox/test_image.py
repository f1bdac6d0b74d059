"""What the sandbox's environment provides on any Debian-based image."""

from codriver.sandbox.protocol import SandboxSpec
from codriver.sandbox.session import AsyncSandbox

BUILD_WHEEL = r"""
mkdir probe-1.dist-info && echo 'print("installed")' >probe.py && cd probe-1.dist-info
printf 'Metadata-Version: 2.1\nName: probe\nVersion: 1\n' >METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >WHEEL
touch RECORD && cd .. && zip -qr probe-1-py3-none-any.whl probe.py probe-1.dist-info
"""


async def test_pip_installs_without_a_virtual_environment(image, tmp_path):
    async with AsyncSandbox(SandboxSpec(image=image, home=tmp_path)) as sandbox:
        await sandbox.exec(BUILD_WHEEL)
        result = await sandbox.run("pip install -q --no-index *.whl && python3 -I -m probe", 120)
    assert (result.exit_code, result.output.strip()) == (0, "installed")
