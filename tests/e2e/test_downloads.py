"""Downloads of step output, and of files that contain a secret."""

import pytest

from codriver.bridge.room.permissions import OWNER, RefusedError
from tests.support.room import GUEST


async def test_a_granted_member_downloads_full_output_without_secrets(room):
    result = await room.sandbox.run("seq 1 50000")
    room.add_member(GUEST)
    with pytest.raises(RefusedError):
        await room.download_output(GUEST, result.output_path)
    await room.set_granted(OWNER, GUEST, True)
    expected = [str(number).encode() for number in range(1, 50001)]
    assert (await room.download_output(GUEST, result.output_path)).split() == expected

    await room.sandbox.exec(f"ln -sf /etc/passwd {result.output_path}")
    with pytest.raises(RefusedError, match="Output files are in"):
        await room.download_output(GUEST, result.output_path)

    await room.secrets.set_secret(OWNER, "TOKEN", "correct-horse")
    await room.sandbox.run('echo "key=$TOKEN" > env; tar cf env.tar env')
    await room.remove_secret(OWNER, "TOKEN")
    assert await room.download_file(GUEST, "env") == b"key=[secret TOKEN]\n"
    with pytest.raises(RefusedError, match="contains a secret"):
        await room.download_file(GUEST, "env.tar")
