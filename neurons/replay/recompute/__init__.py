"""Making a validator's measurements and audits again. Only this part of replay needs a model, or torch."""
