"""`xpu-core compiler`: Intel's current compiler and driver, unpacked from Debian's packages with no root."""
