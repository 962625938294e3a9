"""Result files and checkpoint folders."""
