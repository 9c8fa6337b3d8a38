# Dependencies come from the active Python environment. See docs/contributing.md.

py_library(
    name = "lib",
    srcs = glob(["tf_robust/**/*.py"]),
    data = glob([
        "tf_robust/configs/**/*.gin",
        "tf_robust/report/*.html",
    ]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

[py_binary(
    name = command,
    srcs = ["tf_robust/__main__.py"],
    args = [command],
    legacy_create_init = False,
    main = "tf_robust/__main__.py",
    deps = [":lib"],
) for command in [
    "train",
    "evaluate",
    "certify",
    "generate",
    "rank",
    "sweep",
    "export",
    "predict",
    "check",
    "list",
]]

[py_test(
    name = path[len("tests/"):-len(".py")],
    size = "large",
    srcs = [path] + glob(
        ["tests/*.py"],
        exclude = ["tests/test_*.py"],
    ),
    args = [path],
    data = glob(["tests/releases/*"]),
    legacy_create_init = False,
    main = "tests/bazel_main.py",
    deps = [":lib"],
) for path in glob(
    ["tests/test_*.py"],
    # These read the checkout itself.
    exclude = [
        "tests/test_docs.py",
        "tests/test_wheel.py",
    ],
)]
