slicerMacroBuildScriptedModule(
  NAME TRACE
  SCRIPTS TRACE.py
  RESOURCES
    Resources/Batch/batch_export.py
    Resources/Batch/batch_measure.py
    Resources/Batch/batch_model.py
    Resources/Batch/batch_rebuild.py
    Resources/Batch/batch_score.py
    Resources/Icons/TRACE.png
    Resources/UI/TRACE.ui
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT TRACE.py)
endif()
