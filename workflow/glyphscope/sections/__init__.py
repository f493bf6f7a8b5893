"""The report's sections, one package each. `registry` lists them, and `section` defines one."""
