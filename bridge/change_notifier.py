"""A notification that wakes only the tasks that are already waiting."""

import asyncio


class ChangeNotifier(asyncio.Event):
    def notify_all(self) -> None:
        self.set()
        self.clear()
