"""What a real run did in some of its steps, as a folder. docs/concepts/traces.md describes it."""
