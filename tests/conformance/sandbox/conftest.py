"""What every SandboxBackend must pass. These tests use no backend-specific call."""

from tests.support.shells import clean_sandbox as clean_sandbox
from tests.support.shells import screen as screen
