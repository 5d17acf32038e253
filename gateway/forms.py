from django import forms


class McpTokenForm(forms.Form):
    label = forms.CharField(label="Client's name", max_length=100, help_text="Reviewers see it beside each call.")
