"""The policies that follow fixed rules, and split requests only by the engines' roles."""
