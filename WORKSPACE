workspace(name = "tf_robust_workspace")
