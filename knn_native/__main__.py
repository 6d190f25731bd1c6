from knn_native.cli import console

raise SystemExit(console())
