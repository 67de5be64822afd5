"""The queries behind `dostavka.operations`. Each takes a `Line`, or names its owner."""
