"""The checkpoint folders of release 0.2.0, which are read and never written."""
