"""`python -m tf_robust` is `tf-robust`."""

from tf_robust.cli.main import main

if __name__ == "__main__":
    main()
