"""The download Job runs this package. It is internal: only the operator writes its arguments."""
