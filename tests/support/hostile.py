"""Text that does harm wherever it is taken for markup."""

HOSTILE = "</title></script><script>alert(1)</script><img src=x onerror=alert(2)>\"'&{{7*7}}[red][/x]\x1b[2J"
