exports_files(["load_test.sh"])
