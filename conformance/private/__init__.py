"""Every use of a dependency's private API, one module for each. Look here first when an upgrade breaks the suite."""
