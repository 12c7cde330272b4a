from ._buffer import Buffer as Buffer
from ._command_list import CommandList as CommandList

__version__: str
