name: gpuemu
description: Check every GPU kernel in the project on an ordinary CPU runner, and upload the report.
branding:
  icon: check-circle
  color: green

inputs:
  working-directory:
    description: The project's folder.
    default: .
  python-version:
    description: The Python to set up. Empty uses the one that an earlier step prepared.
    default: "3.12"
  extras:
    description: The extras of gpuemu to install, such as triton, jax or tf.
    default: triton
  install:
    description: Further arguments for pip install, such as "-e ." or "-r requirements.txt".
    default: ""
  budget:
    description: A time budget, such as 10m.
    default: ""
  shard:
    description: Run one part of the project, written I/N.
    default: ""
  merge:
    description: With true, join the shards that earlier jobs uploaded instead of running kernels.
    default: "false"
  args:
    description: Further arguments for gpuemu ci, such as "--iterations 500".
    default: ""
  signing-key:
    description: The text of a private key, from a secret, with which to sign the report.
    default: ""
  artifact-name:
    description: The name of the artifact. A shard adds its number.
    default: gpuemu

outputs:
  status:
    description: pass, fail, inconclusive or error.
    value: ${{ steps.sign.outputs.status || steps.gate.outputs.status }}
  folder:
    description: The folder with report.html, result.json, junit.xml and failures/.
    value: ${{ steps.gate.outputs.folder }}

runs:
  using: composite
  steps:
    - if: inputs.python-version != ''
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}

    - name: Install gpuemu
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_EXTRAS: ${{ inputs.extras }}
        INPUT_INSTALL: ${{ inputs.install }}
        INPUT_MERGE: ${{ inputs.merge }}
      run: python "$GITHUB_ACTION_PATH/action/main.py" install

    - if: inputs.merge == 'true'
      uses: actions/download-artifact@v8
      with:
        pattern: ${{ inputs.artifact-name }}-shard-*
        path: ${{ runner.temp }}/${{ inputs.artifact-name }}-shards

    - name: Check the kernels
      id: gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_BUDGET: ${{ inputs.budget }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_MERGE: ${{ inputs.merge }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_ARTIFACT_NAME: ${{ inputs.artifact-name }}
      run: python "$GITHUB_ACTION_PATH/action/main.py" check

    # Only this step gets the key. It imports nothing from the project, whatever PYTHONPATH says.
    - name: Sign the report
      id: sign
      if: ${{ !cancelled() && inputs.signing-key != '' && steps.gate.outputs.ended == 'true' }}
      shell: bash
      env:
        INPUT_SIGNING_KEY: ${{ inputs.signing-key }}
        INPUT_FOLDER: ${{ steps.gate.outputs.folder }}
      run: python -E -P "$GITHUB_ACTION_PATH/action/main.py" sign

    - if: always() && steps.gate.outputs.folder != ''
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.gate.outputs.artifact }}
        path: ${{ steps.gate.outputs.folder }}
        overwrite: true
