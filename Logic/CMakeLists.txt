file(GLOB_RECURSE scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} cranioshape/*.py)
file(GLOB_RECURSE resources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  cranioshape/*.html cranioshape/*.js cranioshape/*.json cranioshape/*.md cranioshape/*.safetensors cranioshape/*.svg cranioshape/py.typed)
slicerMacroBuildScriptedModule(NAME CranioShapeLib SCRIPTS ${scripts} RESOURCES ${resources})
