"""DVC: the stages that follow from params.yaml, and the record of what a flow has made."""
