slicerMacroBuildScriptedModule(
  NAME ImplantCompletion
  SCRIPTS ImplantCompletion.py
  RESOURCES
    Resources/Batch/batch_implant.py
    Resources/Icons/ImplantCompletion.png
    Resources/UI/ImplantCompletion.ui
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT ImplantCompletion.py)
endif()
