"""Workers forked from a warm template and confined by the Linux kernel. Imported only there."""
