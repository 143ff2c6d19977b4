"""The same jobs in other libraries, and in another build of this one."""
