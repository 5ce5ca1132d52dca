"""What the checks judge with: plain functions of frozen data, with no process group."""
