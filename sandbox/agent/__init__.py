"""The container's init process. The host sends these modules at each start.

They and their imports use only the standard library of Python 3.9.
"""
