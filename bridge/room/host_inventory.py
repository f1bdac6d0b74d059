"""Reads nmap's XML files in the workspace, and logs the table of hosts when it changes."""

import asyncio
from contextlib import aclosing, suppress

from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.redaction import redact_value
from codriver.bridge.room.workspace_browser import read_process_output
from codriver.bridge.views.host_table import HostTable, Scan, merge_scans, parse_scan
from codriver.sandbox.protocol import WORKSPACE, FileError, SandboxError
from codriver.sandbox.session import AsyncSandbox

MAX_XML_FILE_COUNT = 2000
MAX_XML_BYTES = 16 << 20
MAX_TOTAL_XML_BYTES = 64 << 20
MAX_LISTING_BYTES = 8 << 20
HEAD_BYTES = 4096
FIND_SCRIPT = rf"""
find {WORKSPACE} -type f -iname '*.xml' -printf '%p\0%C@ %s\0' 2>/dev/null || (($? == 1))
"""
# The events after which the workspace may hold other files.
CHANGE_EVENTS = (e.TaskEnded, e.DriveEnded, e.FileMoved, e.Restored, e.ShellClosed)


class HostInventory:
    def __init__(self, event_log: EventLog, sandbox: AsyncSandbox) -> None:
        self._event_log, self._sandbox = event_log, sandbox
        self._lock = asyncio.Lock()
        # By path, ctime and size: the scan, or None for other XML, and the bytes that were read.
        self._cache: dict[tuple[str, str], tuple[Scan | None, int]] = {}
        self._merged_inputs: object = None
        self._refreshed_seq = event_log.state.seq

    async def refresh_table(self) -> HostTable:
        """If the sandbox fails, return the logged table with a warning."""
        log = self._event_log
        async with self._lock:
            seq, logged = log.state.seq, log.state.findings.hosts
            try:
                scans, warnings = await self._read_scans()
            except SandboxError as error:
                warning = log.redactor.redact_text(f"The workspace could not be read: {error}")
                return HostTable(logged.hosts, logged.sources, [*logged.warnings, warning])
            if (inputs := (scans, warnings, log.redactor)) == self._merged_inputs:
                self._refreshed_seq = seq
                return logged
            # Redacted before `merge_scans` truncates a field, which could split a secret.
            table = await asyncio.to_thread(lambda: merge_scans(redact_value(scans, log.redactor)))
            table.warnings.extend(redact_value(warnings, log.redactor))
            if table != log.state.findings.hosts:
                log.record_event(e.HostsRecorded(table))
            self._refreshed_seq, self._merged_inputs = seq, inputs
            return table

    async def refresh_if_stale(self) -> None:
        entries = self._event_log.store.read_after(self._refreshed_seq)
        if any(isinstance(entry.event, CHANGE_EVENTS) for entry in entries):
            await self.refresh_table()

    async def watch_log(self) -> None:
        """Runs until cancelled."""
        async with aclosing(self._event_log.follow_entries(self._refreshed_seq)) as entries:
            async for entry in entries:
                if isinstance(entry.event, CHANGE_EVENTS) and entry.seq > self._refreshed_seq:
                    await self.refresh_table()

    async def _read_scans(self) -> tuple[list[Scan], list[str]]:
        output = await read_process_output(self._sandbox, FIND_SCRIPT, [], MAX_LISTING_BYTES)
        fields = output.decode(errors="replace").split("\0")[:-1]
        keys = sorted(zip(fields[::2], fields[1::2], strict=False), key=lambda key: key[1])[::-1]
        cache, total_bytes = {}, 0
        for key in keys[:MAX_XML_FILE_COUNT]:
            if total_bytes < MAX_TOTAL_XML_BYTES:
                cache[key] = self._cache.get(key) or await self._read_scan(key[0])
                total_bytes += cache[key][1]
        self._cache = cache
        warning = f"Only the newest {len(cache)} of {len(keys)} XML files were read."
        return [scan for scan, _ in cache.values() if scan], [warning] * (len(cache) < len(keys))

    async def _read_scan(self, path: str) -> tuple[Scan | None, int]:
        with suppress(FileError):
            if b"nmaprun" in await self._sandbox.read_bytes(path, limit=HEAD_BYTES):
                data = await self._sandbox.read_bytes(path, limit=MAX_XML_BYTES)
                scan = await asyncio.to_thread(parse_scan, path, data)
                if scan and len(data) == MAX_XML_BYTES:
                    scan.warning = f"Only the first {MAX_XML_BYTES >> 20} MB of {path} were read."
                return scan, len(data)
        return None, 0
