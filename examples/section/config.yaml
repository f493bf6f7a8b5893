# In this folder, run: glyphscope run -o .
datasets:
  - {name: digits, preset: mnist-5k}

sections: [ink] # the one line that registers the folder

ink: {heavy: 0.3}
