"""Cross-validates a kernel model: joblib runs the folds, and each fold's solver uses BLAS."""

from sklearn.datasets import make_regression
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import cross_val_score

features, target = make_regression(n_samples=1500, n_features=50, noise=10, random_state=0)
model = KernelRidge(kernel="rbf", alpha=0.01, gamma=0.001)
print(f"R2 {cross_val_score(model, features, target, cv=8, n_jobs=-1).mean():.3f}")
