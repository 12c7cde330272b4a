"""The `xpu-core` command. Each subcommand is a module with `main(options)`, imported only when it is used."""
